"""Lines as other trainers write them."""

OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
START = "Loading checkpoint shards: 100%|██████████| 2/2 [00:03<00:00,  1.60s/it]\n"
CLOSING = "{'train_runtime': 99.5, 'train_samples_per_second': 4.0, 'train_loss': 7.25, 'epoch': 1.0}\n"


def bar(done, total, seconds_each=2, title=""):
    def clock(seconds):
        return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}".removeprefix("0:")

    pace = f"{clock((total - done) * seconds_each)},  {seconds_each:.2f}s/it" if done else "?, ?it/s"
    return f"\r{title}{100 * done // total:3}%|██  | {done}/{total} [{clock(done * seconds_each)}<{pace}]"


def step_dict(loss, epoch, **more):
    return f"{ ({'loss': loss, 'grad_norm': 1.0, 'learning_rate': 2e-5} | more | {'epoch': epoch}) }\n"


def trainer(losses, total=None, first=1, **columns):
    """A dict at every tenth step. Each further column is a list as long as the losses."""
    total, text = total or 10 * len(losses), bar(0, total or 10 * len(losses))
    for index, loss in enumerate(losses):
        step, more = 10 * (first + index), {name: values[index] for name, values in columns.items()}
        evaluated = more.pop("eval_loss", None)
        text += bar(step, total) + "\r      \r" + step_dict(loss, round(step / total, 4), **more)
        if evaluated is not None:
            text += "".join(f"\n{bar(done, 7, 1)}\x1b[A" for done in range(7))
            text += f"\r{ ({'eval_loss': evaluated, 'eval_runtime': 7.0, 'epoch': step / total}) }\n"
    return text


def traceback(error, prefix=""):
    lines = [
        "Traceback (most recent call last):",
        '  File "train.py", line 9, in <module>',
        "    main()",
        error,
    ]
    return "".join(f"{prefix}{line}\n" for line in lines)


def neox(step, loss, total=100, nans=0):
    loss_field = "" if loss is None else f" lm_loss: {loss:.6E} |"
    return (
        f" samples/sec: 12.000 | iteration {step:8}/{total:8} | elapsed time per iteration (ms): 500.0 |"
        f" learning rate: 6.000E-04 | approx flops per GPU: 900.0GFLOPS |{loss_field}"
        f" number of skipped iterations:   0 | number of nan iterations: {nans:3} |\n"
    )


def nanotron(step, loss, total=100):
    return (
        f"01/02/2025 10:00:00 [\x1b[32mINFO\x1b[0m|DP=0|PP=0|TP=0]: iteration: {step} / {total} |"
        " consumed_tokens: 1.05M | elapsed_time_per_iteration_ms: 1.2K | tokens_per_sec: 87.4K |"
        f" lm_loss: {loss:.3g} | lr: 0.0003 | model_tflops_per_gpu: 41.5 | grad_norm: 0.82\n"
    )


def ane(step, loss):
    return f'step {step:<4} loss={loss:.4f}\n{{"type":"step","step":{step},"loss":{loss:.6f},"compiles":7}}\n'
