"""Running ops eagerly, and recording them: the tape, forward mode and tracing."""
