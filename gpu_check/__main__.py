from gpu_check.stages import main

main()
