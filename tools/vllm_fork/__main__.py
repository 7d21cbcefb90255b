from vllm_fork.cli import main

main()
