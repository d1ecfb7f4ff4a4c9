# Uses no model that has seen a box or a mask: the candidates are token groups and color regions, and names are unused.
candidates:
  model: null
masks:
  enabled: true
# Here the dense head detects alone, or beside a weaker classifier, so it is wider and sees more pasted crowds.
detector:
  width: 128
crowds:
  composites: 2400
