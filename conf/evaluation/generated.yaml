source: generated
