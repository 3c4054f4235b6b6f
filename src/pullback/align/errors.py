"""What can be wrong with the images or the folder that a user gives."""

import pullback as pb


class InputError(pb.PullbackError, ValueError):
    """An image cannot be read or aligned, or the results cannot be written."""
