<?xml version="1.0" encoding="utf-8"?>
<testsuites>
  <testsuite name="compmode" tests="27" failures="14" errors="1" skipped="1">
    <testcase classname="compmode" name="aten._to_copy.default" />
    <testcase classname="compmode" name="aten.randn.default" />
    <testcase classname="0" name="aten.mm.default">
      <failure message="aten.mm.default is wrong (local, call 5, step 0) in 0">aten.mm.default is wrong (local, call 5, step 0) in 0
  write.py:48  layers.to("sim")(randn(2, 3)).neg()
  float32[2, 40]: 16 of 80 values beyond rounding; worst at [0, 33]: 0, golden -0.4869, allowed &#177;4e-07
  columns 32-39 are all zero: the last, partial 32-wide tile
  reproduce: pytest report/repro/test_aten_mm_worst_element_call_5.py</failure>
    </testcase>
    <testcase classname="1" name="aten.tanh.default" />
    <testcase classname="2" name="aten.addmm.default" />
    <testcase classname="compmode" name="aten.add_.Tensor">
      <failure message="aten.add_.Tensor is wrong (local, call 1, step 0)">aten.add_.Tensor is wrong (local, call 1, step 0)
  write.py:83  add("aliased", checked(lambda: on_sim[1:3].add_(on_sim[3], alpha=2.5)), ["scale", "add_"])
  float32[2]: 2 of 2 values beyond rounding; worst at [0]: -1.328, golden -1.446, allowed &#177;2e-06
  no pattern was found in the error
  reproduce: pytest report/repro/test_aten_add_Tensor_worst_element_call_1.py</failure>
    </testcase>
    <testcase classname="compmode" name="aten.multinomial.default">
      <failure message="aten.multinomial.default is wrong (local, call 1, step 0)">aten.multinomial.default is wrong (local, call 1, step 0)
  write.py:84  add("rule", checked(lambda: probabilities.multinomial(1)), ["impossible_class"])
  int64[1]: it breaks a rule of this op
  a class of probability zero was drawn
  reproduce: pytest report/repro/test_aten_multinomial_rule_call_1.py</failure>
    </testcase>
    <testcase classname="compmode" name="aten.exp.default">
      <failure message="aten.exp.default is wrong (local, call 1, step 0)">aten.exp.default is wrong (local, call 1, step 0)
  write.py:40  work()
  float32[4]: 4 of 4 values are more than 4 ULP off; worst at [0]: 1.33, golden 1.449
  the output is the golden times 0.918
  reproduce: pytest report/repro/test_aten_exp_checker_call_1.py</failure>
    </testcase>
    <testcase classname="compmode" name="user_kernels.double">
      <failure message="user_kernels.double is wrong (local, call 1, step 0)">user_kernels.double is wrong (local, call 1, step 0)
  write.py:88  add("wrapped", checked(lambda: user.double(x, **plain)))
  float32[4]: 4 of 4 values beyond rounding; worst at [1]: 3.333, golden 2.667, allowed &#177;2.6e-06
  the output is the golden times 1.25
  reproduce: pytest report/repro/test_user_kernels_double_worst_element_call_1.py</failure>
    </testcase>
    <testcase classname="compmode" name="user_kernels.relu">
      <failure message="user_kernels.relu is wrong (local, call 1, step 0)">user_kernels.relu is wrong (local, call 1, step 0)
  write.py:91  add("shipped golden", checked(lambda: user.relu(x)))
  float32[4]: 4 of 4 values are beyond rtol=1e-05, atol=1e-08; worst at [0]: 1.5, golden 1
  the output is the golden plus 0.5
  reproduce: pytest report/repro/test_user_kernels_relu_checker_call_1.py</failure>
    </testcase>
    <testcase classname="compmode" name="user_kernels.triple">
      <failure message="user_kernels.triple is wrong (local, call 1, step 0)">user_kernels.triple is wrong (local, call 1, step 0)
  write.py:92  add("lambda golden", checked(lambda: user.triple(x.clone())))
  float32[4]: 4 of 4 values beyond rounding; worst at [2]: 5.833, golden 5, allowed &#177;0.093
  the output is the golden times 1.167
  reproduce: pytest report/repro/test_user_kernels_triple_worst_element_call_1.py</failure>
    </testcase>
    <testcase classname="compmode" name="user_kernels.Double">
      <failure message="user_kernels.Double is wrong (local, call 1, step 0)">user_kernels.Double is wrong (local, call 1, step 0)
  write.py:93  add("autograd function", checked(lambda: user.Double.apply(x)))
  float32[4]: 4 of 4 values beyond rounding; worst at [1]: 3.333, golden 2.667, allowed &#177;2.6e-06
  the output is the golden times 1.25
  reproduce: pytest report/repro/test_user_kernels_Double_worst_element_call_1.py</failure>
    </testcase>
    <testcase classname="compmode" name="user_kernels.DoubleWithBackward" />
    <testcase classname="compmode" name="user_kernels.DoubleWithBackward.backward">
      <failure message="user_kernels.DoubleWithBackward.backward is wrong (local, call 2, step 0)">user_kernels.DoubleWithBackward.backward is wrong (local, call 2, step 0)
  write.py:95  add("backward", checked(lambda: user.DoubleWithBackward.apply(leaf).backward(x)), shrinks=False)
  forward: write.py:95  add("backward", checked(lambda: user.DoubleWithBackward.apply(leaf).backward(x)), shrinks=False)
  output[0], float32[4]: 4 of 4 values beyond rounding; worst at [2]: 4.167, golden 3.333, allowed &#177;2.9e-06
  the output is the golden times 1.25
  reproduce: pytest report/repro/test_user_kernels_DoubleWithBackward_backward_worst_element_call_2.py</failure>
    </testcase>
    <testcase classname="compmode" name="user_kernels.halve.default">
      <failure message="user_kernels.halve.default is wrong (local, call 1, step 0)">user_kernels.halve.default is wrong (local, call 1, step 0)
  write.py:98  add("custom op", checked(lambda: user.halve(on_sim)))
  float32[4]: 4 of 4 values beyond rounding; worst at [3]: -0.1944, golden -0.243, allowed &#177;2e-07
  the output is the golden times 0.8
  reproduce: pytest report/repro/test_user_kernels_halve_worst_element_call_1.py</failure>
    </testcase>
    <testcase classname="compmode" name="jax.numpy.tanh">
      <failure message="jax.numpy.tanh is wrong (local, call 1, step 0)">jax.numpy.tanh is wrong (local, call 1, step 0)
  write.py:101  work = lambda module=module, array=array: module.tanh(array)  # noqa: E731
  float32[4]: 4 of 4 values beyond rounding; worst at [3]: 2, golden 0.964, allowed &#177;1e-06
  the values equal those of argument 'x'
  reproduce: pytest report/repro/test_jax_numpy_tanh_worst_element_call_1.py</failure>
    </testcase>
    <testcase classname="compmode" name="mlx.core.tanh">
      <failure message="mlx.core.tanh is wrong (local, call 1, step 0)">mlx.core.tanh is wrong (local, call 1, step 0)
  write.py:101  work = lambda module=module, array=array: module.tanh(array)  # noqa: E731
  float32[4]: 4 of 4 values beyond rounding; worst at [3]: 2, golden 0.964, allowed &#177;1e-06
  the values equal those of argument 0
  reproduce: pytest report/repro/test_mlx_core_tanh_worst_element_call_1.py</failure>
    </testcase>
    <testcase classname="compmode" name="backend.graph0">
      <failure message="backend.graph0 is wrong (local, call 1, step 0)">backend.graph0 is wrong (local, call 1, step 0)
  write.py:106  compiled = torch.compile(lambda x: x.sin(), backend=compmode.checked_backend(user.backend))
  output[0], float32[4]: 4 of 4 values beyond rounding; worst at [2]: 1.493, golden 0.9954, allowed &#177;7.7e-07
  the output is the golden times 1.5
  minimized on backend: 1 failure in 1 node, after 3 runs
    wrong: sin
      write.py:106  compiled = torch.compile(lambda x: x.sin(), backend=compmode.checked_backend(user.backend))
      output['sin'], float32[4]: 4 of 4 values beyond rounding; worst at [2]: 1.493, golden 0.9954, allowed &#177;7.7e-07
      the output is the golden times 1.5
  reproduce: pytest report/repro/test_backend_graph0_worst_element_call_1.py</failure>
    </testcase>
    <testcase classname="a" name="Neg" />
    <testcase classname="y" name="Tanh">
      <failure message="Tanh is wrong (local, call 2, step 0) in y">Tanh is wrong (local, call 2, step 0) in y
  float32[4]: 4 of 4 values beyond rounding; worst at [2]: -1.52, golden -0.7602, allowed &#177;7.2e-07
  the output is the golden times 2
  reproduce: pytest report/repro/test_Tanh_worst_element_call_2.py</failure>
    </testcase>
    <testcase classname="compmode" name="user_kernels.imprecise">
      <system-out>imprecise: user_kernels.imprecise (1 call, error 0.11): it rounds to bfloat16 on the way</system-out>
    </testcase>
    <testcase classname="compmode" name="aten.full.default" />
    <testcase classname="compmode" name="aten.log.default" />
    <testcase classname="compmode" name="aten.sum.default" />
    <testcase classname="compmode" name="aten._local_scalar_dense.default" />
    <testcase classname="(unchecked)" name="user.no_golden">
      <error message="user.no_golden was not checked in 1 call: it has no golden: give it one with register_golden">user.no_golden was not checked in 1 call: it has no golden: give it one with register_golden</error>
    </testcase>
    <testcase classname="(left out)" name="aten.neg.default">
      <skipped message="1 call left out by exclude">1 call left out by exclude</skipped>
    </testcase>
  </testsuite>
</testsuites>
