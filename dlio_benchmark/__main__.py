from dlio_benchmark.cli.benchmark import main

raise SystemExit(main())
