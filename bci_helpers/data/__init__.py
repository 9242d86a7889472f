"""The book's data sets."""

from bci_helpers.data.files import DataUnavailableError
from bci_helpers.data.readers import load, using_stand_ins

__all__ = ["DataUnavailableError", "load", "using_stand_ins"]
