"""Compare plain and speculative generation in a browser (pip install gradio). Takes --target, --draft and --port.

The app is in the package, so that `hf-specsample export --space` can publish it too.
"""

from hf_specsample.demo import main

main()
