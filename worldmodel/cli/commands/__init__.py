"""The commands, grouped by job."""

from collections.abc import Callable

from worldmodel.cli.commands import logs, preparing, results, train, trained

COMMANDS: dict[str, tuple[Callable, Callable, str]] = {  # what adds its flags, what runs it, and its help
    "train": (train.add_arguments, train.run, "Train the runs of a config."),
    "fit": (logs.add_fit, logs.run_fit, "Learn a model from a log, and test its forecasts."),
    "forecast": (logs.add_forecast, logs.run_forecast, "Fill in what a fitted model expects under a table's actions."),
    "list": (preparing.add_list, preparing.run_list, "Show the presets, suites, environments, agents and their parts."),
    "plot": (results.add_plot, results.run_plot, "Draw learning curves, or the final score against an option."),
    "report": (results.add_report, results.run_report, "Write one page of statistics and plots, and print its tables."),
    "export": (results.add_export, results.run_export, "Write metrics for other tools, or a policy or model as ONNX."),
    "eval": (trained.add_eval, trained.run_eval, "Play a stored run on fresh episodes, or test its model on a file."),
    "dream": (trained.add_dream, trained.run_dream, "Show what a run's model imagines, beside what really happens."),
    "collect": (trained.add_collect, trained.run_collect, "Record transitions as a dataset."),
    "dataset": (logs.add_dataset, logs.run_dataset, "Check a dataset, and say what is in it."),
    "check-env": (preparing.add_check_env, preparing.run_check_env, "Check an environment against the contract."),
    "submit": (preparing.add_submit, preparing.run_submit, "Start one cluster job per unfinished shard."),
    "merge": (results.add_merge, results.run_merge, "Join shards, or several seeds of a config, into one run folder."),
    "schema": (preparing.add_schema, preparing.run_schema, "Print the configs' JSON Schema, for editors' completion."),
}
