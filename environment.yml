# From the root of a clone:
#   conda env create -f environment.yml
#   conda activate milepost
#   make services   # Omniboard, for `milepost board`: only npm has it
name: milepost
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - mongodb
  - seaweedfs
  - nodejs=20
  - make
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[dev]
