"""The book's data sets."""

from bci_helpers.data.files import DataUnavailableError
from bci_helpers.data.notice import using_stand_ins
from bci_helpers.data.readers import load

__all__ = ["DataUnavailableError", "load", "using_stand_ins"]
