"""Which failure of a job is most likely to be the cause of the others."""

# These reasons cannot follow from another rank's failure, so they come first. Time alone would not do, since a kill is
# dated up to a heartbeat early.
ROOT_CAUSES = ("oom", "nonfinite", "hardware")
# Another rank's hang or death causes these, so they come last.
CONSEQUENCES = ("collective_timeout", "network")
# Release 1 has no reason for a lost connection. In its rank files, one is an exception of these types.
NETWORK_ERROR_TYPES = ("DistNetworkError", "DistStoreError")
