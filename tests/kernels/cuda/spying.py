"""Recording the calls that the launch code makes to CuPy."""


def spy(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: (calls.append(given), original(*given))[1])
    return calls
