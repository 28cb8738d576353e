import signal

from nibblemm._command import main

signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up, as after Ctrl-C
raise SystemExit(main())
