"""Check the numbers and statements in a text against the computation behind them.

The claims describe the original data, so they are not checked on the synthetic stand-ins.
"""

from decimal import Decimal, InvalidOperation

from bci_helpers.data import using_stand_ins


class ClaimError(AssertionError):
    """The text says something that the computation does not bear out."""


def about(value: float, stated: str, *, within: float = 0.0) -> None:
    """Check that ``value`` rounds to the figure in the text.

    Parameters
    ----------
    value
        The computed number.
    stated
        The figure as the text prints it, such as ``"-9.80"``, ``"1,794"`` or ``"95%"`` (for a
        value of 0.95). Its last digit sets the rounding.
    within
        Further error to allow, in the units of ``value``: Monte Carlo error, or the coarser
        rounding of "about 1,800".

    Raises
    ------
    ClaimError
        If the two differ by more than half a unit of the last digit plus ``within``.
    """
    if not isinstance(stated, str):
        raise TypeError(f"Give the stated figure as text, '{stated}', so that its rounding shows.")
    try:
        figure = Decimal(stated.replace("−", "-").replace(",", "").replace("%", "e-2"))
        half_unit = 10.0 ** int(figure.as_tuple().exponent) / 2
    except (InvalidOperation, ValueError):
        raise ValueError(f"Cannot read {stated!r} as a number.") from None
    allowed = half_unit + within
    holds(
        abs(float(value) - float(figure)) <= allowed * (1 + 1e-9),  # a tie may round either way
        f"{stated} (give or take {allowed:.3g}), but the value is {float(value):.6g}",
    )


def holds(condition: bool, text: str) -> None:
    """Check a statement in words.

    Parameters
    ----------
    condition
        The computed truth of the statement.
    text
        The statement, such as ``"adjustment narrows the interval"``.

    Raises
    ------
    ClaimError
        If ``condition`` is false.
    """
    if not using_stand_ins() and not condition:
        raise ClaimError(f"The text no longer holds: {text}")
