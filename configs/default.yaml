# The default recipe overrides nothing: docs/settings.md lists every setting with its default.
# To make your own, copy this file, add what should differ, and pass it with --config:
#
# features:
#   long_side: 560
