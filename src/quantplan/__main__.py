from quantplan.pipeline.cli import entry

if __name__ == "__main__":
    entry()
