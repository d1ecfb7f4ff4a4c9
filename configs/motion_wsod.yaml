# Weakly-supervised detection through (hallucinated) motion (Gungor and Kovashka) at its published size, which wants
# a large GPU: MIST on VGG16, from tags alone. docs/papers.md gives the settings for each row of the paper's table.
data:
  negatives: null
features:
  backbone: vgg16.tv_in1k
  conv_stride: 8
  long_side: 896
  tiles: 1
proposals:
  method: selective_search
  count: 2000
mining:
  clusters: 0
detector:
  labels: tags
  rounds: 1
  width: null
  dense: false
  fine_tune: true
  frozen_below_stride: 4
  scales: [480, 576, 688, 864, 1000, 1200]
  nms: 0.3
  merge: false
crowds:
  composites: 0
mist:
  weight: 1
  proposals: 2000
  channels: null
  pretrained: true
  dropout: 0.5
motion:
  source: hallucinated
  camera: corners
  contrast: image
  weight: 1
  select: images
  add_frames: false
  max_photos: null
  hallucinator_steps: 10000
training:
  steps: 30000
  max_epochs: 50
  batch_size: 8
  optimiser: sgd
  learning_rate: 0.01
  backbone_rate: 1
  weight_decay: 0.0001
  warm_up: 0.0067
  clip_norm: 100
