"""Loading a user's own Task."""

import importlib
import importlib.util
import sys
from pathlib import Path

import torch
from torch import nn

from launcher.errors import Refusal
from launcher.spec.schema import Spec
from launcher.tasks.protocol import Task
from launcher.user_code import is_users_file, users_errors


def load_task(spec: Spec) -> Task:
    source, name = spec.task.source, spec.task.class_name
    if not source or not name.isidentifier():
        raise Refusal(f"task.target={spec.task.target} names no class.", "Write it as file.py:Class or module:Class.")
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise Refusal(f"task.target names {source}, and there is no such file.")
    folder = str(Path(source).parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)  # so that the file can import its neighbours
    with users_errors("be created with these task.args"):
        module = _import_file(Path(source)) if is_file else importlib.import_module(source)
        kind = getattr(module, name, None)
        if not (isinstance(kind, type) and issubclass(kind, Task)):
            raise Refusal(f"{source} has no class {name} that derives from launcher.Task.")
        return kind(**spec.task.args)


def _import_file(path: Path) -> object:
    """Under a name of its own, so that a file called `datasets.py` or `task.py` hides nothing."""
    found = importlib.util.spec_from_file_location(f"launch_task_{path.stem}", path)
    assert found and found.loader
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


def source_files(spec: Spec) -> tuple[Path, list[Path]]:
    """The folder that the loaded task is imported from, and what it has imported of its package or its neighbours."""
    source = spec.task.source
    loaded = {file for module in list(sys.modules.values()) if isinstance(file := vars(module).get("__file__"), str)}
    files = [Path(file) for file in sorted(loaded) if file.endswith(".py")]
    top = None if source.endswith(".py") else sys.modules[source.partition(".")[0]]
    if top and hasattr(top, "__path__"):
        package = Path(next(iter(top.__path__)))
        return package.parent, [path for path in files if path.is_relative_to(package)]
    main = Path(top.__file__ or "" if top else source)
    near = [path for path in files if is_users_file(str(path)) and path.is_relative_to(main.parent)]
    return main.parent, [main, *(path for path in near if path != main)]


def build_own_model(task: Task, spec: Spec) -> nn.Module:
    model = task.build_model()
    if spec.method != "full":
        from launcher.models.adapters import add_adapters

        add_adapters(model, spec.lora)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise Refusal(f"the model of {spec.task.target} has no parameter with requires_grad, so nothing would train.")
    return model


def empty_own_model(task: Task, spec: Spec) -> tuple[nn.Module, Exception | None]:
    """On the meta device; or else in RAM, with the reason."""
    try:
        with torch.device("meta"):
            return build_own_model(task, spec), None
    except Exception as error:  # it may load weights, which needs real tensors
        with users_errors("build its model"):
            return build_own_model(task, spec), error
