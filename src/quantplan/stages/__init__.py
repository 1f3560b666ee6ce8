"""One module for each stage of dvc.yaml. Each is a function of a job: `run(job)`."""
