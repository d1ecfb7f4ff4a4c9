# MIST from tags alone, without motion: the baseline that transferred boxes are compared with.
base: motion_wsod_quick
motion:
  source: none
