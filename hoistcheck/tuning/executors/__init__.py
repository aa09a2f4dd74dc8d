"""Where builds are compiled and timed: this machine or a cluster, behind a cache."""
