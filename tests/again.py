"""For a file that runs other files' tests again, under fixtures of its own."""


def again(chosen):
    """`chosen` has, for each module, how the names of the wanted tests go on after `test_`."""
    tests = {}
    for module, starts in chosen.items():
        for start in starts.split():
            names = [name for name in vars(module) if name.startswith(f"test_{start}")]
            assert names, f"{module.__name__} has no test_{start}"
            tests |= {name: getattr(module, name) for name in names}
    return tests
