"""Counting the calls that a function makes."""

import gc
import sys


def calls_of(function, *counted):
    """The profiler's event for each call to one of `counted` on this thread.

    Without `counted`, every call has one: "call" for Python code, and "c_call" for a built-in.
    """
    codes, calls = {own.__code__ for own in counted}, []

    def profile(frame, event, _):
        if (event == "call" and frame.f_code in codes) or (not codes and event.endswith("call")):
            calls.append(event)

    gc.collect()
    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls
