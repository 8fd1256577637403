"""Several API processes on one port, for --api-server-count above 1.

    the front process                          each API process
    supervisor   starts and replaces them      __main__, program   its life
    child        one of them                   remote              the engine and `Control`, as it sees them
    relay        requests in, outputs out

They talk over a socket pair each, in the `messages`. Only token ids cross it.
"""
