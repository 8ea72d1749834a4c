import signal
import threading
import time

import pytest

from keras_dsops import threads
from keras_dsops.ops.python_calls import interruptibly


@pytest.mark.parametrize("run", [interruptibly, lambda work: threads.in_parallel(lambda f: f(), [work, int], 2)])
def test_ctrl_c_is_heard_even_if_another_thread_gets_the_signal(run):
    is_heard, has_given_up = threading.Event(), threading.Event()

    def work():
        time.sleep(0.2)
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        if not is_heard.wait(20):
            has_given_up.set()

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run(work)
        assert not has_given_up.is_set()
    finally:
        is_heard.set()
        signal.signal(signal.SIGINT, earlier)
