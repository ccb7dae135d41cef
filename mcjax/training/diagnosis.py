def diagnose(job, result):
    return ()
