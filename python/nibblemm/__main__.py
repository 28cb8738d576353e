from nibblemm._command import main

raise SystemExit(main())
