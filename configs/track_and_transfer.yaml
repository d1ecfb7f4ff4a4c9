# Track and Transfer (Singh, Xiao and Lee, 2016) at its published size, which wants a large GPU.
# docs/papers.md lists the departures; track_and_transfer_quick is the same method for a CPU.
data:
  negatives: null
features:
  backbone: alexnet
  long_side: 512
  tiles: 1
  regions: warped
proposals:
  method: selective_search
  count: 2000
mining:
  descriptor: pool5
  grid: 6
  dimensions: null
  witnesses: null
  neighbours: 0.5
  max_seeds: null
  duplicate_iou: 0.25
  duplicate_share: 0.1
  clusters: 200
  regions_per_image: null
tracking:
  method: proposals
  frame_stride: 8
  tracks: 9
  min_agreement: 0
  min_contrast: 0
matching:
  template_cells: 48
  template_side: 12
  levels: 7
  pyramid_side: 1713
  frames_per_clip: null
  matches: 20
  search: exact
voting:
  bandwidth: 500
  bandwidth_unit: squared_pixels
  candidates: [100, 250, 500, 1000]
  min_votes: 20
  modes: 1
candidates:
  enabled: false
detector:
  width: null
  dense: false
  fine_tune: true
  nms: 0.3
  merge: false
mist:
  enabled: false
rcnn:
  enabled: true
  positives: 32
  negatives: 96
motion:
  source: none
training:
  steps: 40000
  batch_size: 128
  optimiser: sgd
  milestones: [0.5]
  learning_rate: 0.001
  backbone_rate: 1
  weight_decay: 0.0005
  warm_up: 0
  clip_norm: 100
