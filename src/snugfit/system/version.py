"""The build reads the version from here, so a source tree that is not installed knows it too."""

VERSION = "0.1.0"
