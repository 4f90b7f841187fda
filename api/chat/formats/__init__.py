"""Chat formats: how each model marks its thoughts and tool calls. One file per markup, listed in `known`."""
