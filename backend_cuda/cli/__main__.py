from backend_cuda.cli import main

raise SystemExit(main())
