# Every visible GPU of this machine, or one CPU process if it has none.
