"""The line that a campaign over families prints for each."""


def report(name, errors):
    """Prints a family's errors, by the way in which it ran, and returns whether it is wrong."""
    is_wrong = not all(x < 1e-3 for x in errors.values())
    figures = ", ".join(f"{way} {x:.0e}" for way, x in errors.items())
    print(name, "WRONG" if is_wrong else "right", figures, flush=True)
    return is_wrong
