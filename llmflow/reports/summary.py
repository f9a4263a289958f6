"""The report in words: its title, what stands out, and what qualifies its figures."""

from collections.abc import Iterator
from zoneinfo import ZoneInfo

from llmflow.ledger.periods import Period
from llmflow.reports.figures import Note, Report
from llmflow.reports.money import fraction, known_sum
from llmflow.reports.wording import Wording

LITTLE_USED = 0.25  # of a guarantee
LARGE_CHANGE = 0.2
_GAPS_ON_PAGE_ONE = ("no_history", "partial_history", "gpus_unknown", "energy_partial")
_TERMS = ("guaranteed", "used", "borrowed", "lent", "priced", "guarantee")


def period_of(report: Report) -> Period:
    return Period(report.start, report.end, ZoneInfo(report.timezone))


def title(report: Report, say: Wording) -> str:
    period = period_of(report)
    span = f"{say.day(period.first_day)} \u2013 {say.day(period.last_day)}"
    return say("title.report", period=say.month(period.first_day) if report.month else span)


def status(report: Report, say: Wording) -> str:
    zone = ZoneInfo(report.timezone)
    if report.closed:
        state = say("title.closed", day=say.day(report.closed.closed_at.astimezone(zone).date()))
    else:
        key = "title.under_way" if report.generated_at < report.end else "title.open"
        state = say(key, day=say.day(report.generated_at.astimezone(zone).date()))
    parts = [say("title.sample")] * report.sample + [state, say("title.zone", zone=report.timezone)]
    return " ".join(parts + [say("title.limited")] * report.limited)


def sentence(note: Note, say: Wording) -> str:
    values = {name: say.number(value) if isinstance(value, int) else value for name, value in note.values.items()}
    return say(f"note.{note.code}", **values)


def notes(report: Report, say: Wording) -> list[str]:
    found = [sentence(note, say) for note in report.notes]
    return found + ([say("note.checksum", sha256=report.closed.sha256)] if report.closed else [])


def terms(say: Wording) -> list[str]:
    return [say(f"term.{name}") for name in _TERMS]


def findings(report: Report, say: Wording) -> list[str]:
    used = [*_guarantee(report, say), *_lending(report, say), *_change(report, say)]
    gaps = [sentence(note, say) for note in report.notes if note.code in _GAPS_ON_PAGE_ONE]
    return [*(used if report.total.requests else [say("finding.empty")]), *_slurm(report, say), *gaps]


def _guarantee(report: Report, say: Wording) -> Iterator[str]:
    def named(verdict: str) -> list[str]:
        return [partner.name for partner in report.partners if partner.guarantee.verdict == verdict]

    if missed := named("missed"):
        late = sum(partner.guarantee.kept_waiting or 0 for partner in report.partners if partner.name in missed)
        yield say("finding.missed", names=say.names(missed), count=say.number(late))
    elif held := named("held"):
        everyone = len(held) > 1 and not named("unknown")
        yield say("finding.all_held") if everyone else say("finding.held", names=say.names(held))
    if unknown := named("unknown"):
        yield say("finding.unknown", names=say.names(unknown))


def _lending(report: Report, say: Wording) -> Iterator[str]:
    borrower = max(report.partners, key=lambda partner: partner.borrowed_gpu_hours or 0, default=None)
    lender = max(report.partners, key=lambda partner: partner.lent_gpu_hours or 0, default=None)
    several, sentences = "most_" * (len(report.partners) > 1), []
    if borrower and borrower.borrowed_gpu_hours:
        part = say.percent(fraction(borrower.borrowed_gpu_hours, borrower.occupied_gpu_hours))
        amount = say.measure(borrower.borrowed_gpu_hours)
        sentences.append(say(f"finding.{several}borrowed", name=borrower.name, hours=amount, part=part))
    if lender and lender.lent_gpu_hours:
        sentences.append(say(f"finding.{several}lent", name=lender.name, hours=say.measure(lender.lent_gpu_hours)))
    if sentences:
        yield " ".join(sentences)
    uses = {one.name: fraction(one.occupied_gpu_hours, one.guaranteed_gpu_hours) for one in report.partners}
    if over := [name for name, use in uses.items() if use is not None and use > 1]:
        yield say("finding.over", names=say.names(over))
    if little := [name for name, use in uses.items() if use is not None and use < LITTLE_USED]:
        yield say("finding.little", names=say.names(little))


def _change(report: Report, say: Wording) -> Iterator[str]:
    """By GPU-hours, or the smallest partner would always be the one that changed most."""
    changed = [partner for partner in report.partners if abs(partner.change or 0) >= LARGE_CHANGE]
    if changed:
        one = max(changed, key=lambda one: abs(one.change or 0) * float(one.previous_occupied_gpu_hours or 0))
        before, now = say.measure(one.previous_occupied_gpu_hours), say.measure(one.occupied_gpu_hours)
        yield say("finding.change", name=one.name, before=before, now=now, change=say.percent(one.change, signed=True))


def _slurm(report: Report, say: Wording) -> Iterator[str]:
    if not (found := report.reconciliation) or found.total.starting_gpu_hours is None:
        return
    charged = found.total.slurm_gpu_hours
    if (occupied := fraction(found.total.occupied_gpu_hours, charged)) is not None:
        words = say("finding.slurm", hours=say.measure(charged), part=say.percent(occupied))
        if recovered := fraction(known_sum(price.gpu_hours for price in found.suggested_prices), charged):
            words += " " + say("finding.recovered", part=say.percent(recovered))
        yield words
