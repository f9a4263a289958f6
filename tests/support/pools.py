"""The scheduler alone, with a clock that a test moves by hand."""

from llmflow.fairshare.accounts import Account
from llmflow.fairshare.instances import Instance
from llmflow.fairshare.scheduler import Policy, Scheduler
from llmflow.fairshare.tickets import Lane, Ticket

SHARES = {"a": 26 / 32, "b": 6 / 32}


class Pool:
    """`instances` has a list of slots for each model. Accounts are named by path, and made on first use."""

    def __init__(self, instances=((64,),), shares=SHARES, **policy):
        self.lanes = [Lane([Instance(slots) for slots in lane]) for lane in instances]
        self.scheduler = Scheduler(Policy(shares, **policy), self.lanes, 0)
        self.accounts = {}
        self.now = 0.0

    def account(self, path, share=1):
        if path not in self.accounts:
            parent, _, name = path.rpartition("/")
            self.accounts[path] = Account(name, self.account(parent) if parent else None, share)
        return self.accounts[path]

    def send(self, path, member="someone", model=0, deliver=False, **fields):
        ticket = Ticket(self.lanes[model], self.account(path), member, **fields)
        self.scheduler.submit(ticket, self.now)
        if deliver and ticket.instance:
            self.scheduler.commit(ticket)
        return ticket

    def flood(self, count, *arguments, **fields):
        return [self.send(*arguments, **fields) for _ in range(count)]

    def finish(self, *tickets):
        for ticket in tickets:
            self.scheduler.finish(ticket, self.now)

    def charge(self, path, member, slot_seconds):
        tree = self.scheduler.tree
        tree.charge(tree.leaf(self.account(path), member), slot_seconds, self.now)


def running(tickets):
    return [ticket for ticket in tickets if ticket.instance]
