"""Slurm's accounting: its captures, made-up output, and short views of the result."""

from tests.support.captures import CAPTURES


def captured(name, release="22.05.8"):
    """sreport printed the same in all four releases, so only the first has its files."""
    return CAPTURES / "slurm" / release / f"{name}.txt"


def sreport(rows, unit="Seconds", period="2026-12-01T00:00:00 - 2026-12-31T23:59:59"):
    head = f"Cluster/Account/User Utilization {period}\nUsage reported in TRES {unit}\n"
    lines = (f"lab|{account}|{login}||gres/gpu|{used}\n" for account, login, used in rows)
    return f"{head}Cluster|Account|Login|Proper Name|TRES Name|Used\n{''.join(lines)}"


def gpu_seconds(usage):
    return {name: one.gpu_seconds for name, one in {**usage.partners, **usage.unmapped, "": usage.service}.items()}


def joules(usage):
    return {name: one.joules for name, one in usage.partners.items()}


def notes(usage):
    return {note.code: note.values for note in usage.notes}
