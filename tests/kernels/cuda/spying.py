"""Recording the calls that the launch code makes to CuPy."""


def spy(monkeypatch, module, name):
    """A list that gains the arguments of each call to `module.name`."""
    calls = []
    original = getattr(module, name)

    def recorded(*given):
        calls.append(given)
        return original(*given)

    monkeypatch.setattr(module, name, recorded)
    return calls
