def test_a_run_imports_no_library_that_the_user_did_not(python):
    done = python(
        "import sys, numpy, torch, compmode\n"
        "with compmode.comparison_mode('raise') as run:\n"
        "    compmode.operation(numpy.exp, golden=torch.exp)(numpy.ones(3))\n"
        "print(run.ok, {'jax', 'jaxlib', 'mlx', 'ml_dtypes'} & set(sys.modules))\n"
    )
    assert done.stdout.strip() == "True set()", done.stderr
