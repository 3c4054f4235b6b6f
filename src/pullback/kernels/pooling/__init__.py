"""Average and max pooling. Their gradients are gathers too."""
