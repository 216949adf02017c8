"""From a checkpoint's files to weights on the device, a block at a time."""
