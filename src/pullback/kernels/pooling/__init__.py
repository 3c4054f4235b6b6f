"""Average and max pooling. Their gradients are gathers too.

An average is one of `resampling`'s maps. For a maximum an output scans its window, and for its
gradient an input scans the windows that hold it.
"""
