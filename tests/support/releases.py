"""The commits at which main was released."""

RELEASE, SECOND_RELEASE = "c2a581f", "2585784"
