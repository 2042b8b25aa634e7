# The whole GPU environment. From the clone: conda env create -f environment.yml
name: mmlab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - jupyterlab>=4.2
  - ipywidgets>=8
  - matplotlib-base>=3.10
  # vLLM's wheel is built against one exact torch, so all three come from pip.
  - pip:
      - vllm==0.36.0
      - torch==2.14.0
      - transformers<5.28
      - -e .[transformers]
