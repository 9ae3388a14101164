"""Report on the environment, and name the remedy for what is broken."""

import argparse
import platform
import sys
from importlib import import_module
from importlib.metadata import distributions
from importlib.util import find_spec

from dsanet_mmdet import __version__

REPORTED = ('torch', 'torchvision', 'numpy', 'setuptools', 'transformers', 'pycocotools', 'hotcoco')
# Distributions that install into the same directory, and so overwrite each other's files.
PROVIDERS = {
    'mmcv': ('mmcv', 'mmcv-lite', 'mmcv-full', 'onedl-mmcv'),
    'mmdet': ('mmdet', 'onedl-mmdetection'),
    'mmengine': ('mmengine', 'mmengine-lite', 'onedl-mmengine'),
    'mmpretrain': ('mmpretrain', 'onedl-mmpretrain'),
}
SUPPORTED = {
    'mmcv': 'mmcv-lite==2.1.0',
    'mmdet': 'mmdet==3.3.0',
    'mmengine': 'mmengine==0.10.7',
    'mmpretrain': 'mmpretrain==1.2.0',
}
CHECK_LABELS = {True: 'Passed', False: 'Problem', None: 'Measured'}
REINSTALL = 'pip install --force-reinstall --no-deps'
# Each import is tried in turn. The first sign that its error shows picks the remedy.
IMPORTS = ('torch', 'torchvision', 'cv2', 'mmengine', 'mmcv.ops', 'mmdet.models', 'dsanet_mmdet.training.runner')
REMEDIES = {
    'libGL': 'OpenCV needs a desktop library: pip uninstall opencv-python && pip install opencv-python-headless',
    'torchvision::nms': 'torch and torchvision do not match: pip install --force-reinstall torch torchvision',
    'undefined symbol': f'mmcv was compiled for another torch: pip uninstall mmcv && {REINSTALL} mmcv-lite==2.1.0',
    'MMCV==': f"mmdet refuses this mmcv's version. This keeps its compiled ops: {REINSTALL} mmcv-lite==2.1.0",
    'already registered': f'mmengine is too old for this torch: {REINSTALL} mmengine==0.10.7',
    '': 'Install dsanet-mmdet again without --no-deps, in a new virtual environment if that does not help.',
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--check', action='store_true', help='also try the fast path on this device, for a minute')


def run(args: argparse.Namespace) -> int:
    names = [*REPORTED, *(name for providers in PROVIDERS.values() for name in providers)]
    versions = {name: installed.version for name in names for installed in list(distributions(name=name))[:1]}
    facts = {'dsanet-mmdet': __version__, 'python': f'{platform.python_version()} ({sys.executable})', **versions}
    broken = _find_import_problems()
    if not broken and not (broken := _find_torch_problems()):
        facts |= _collect_runtime_info()
    print('\n'.join(f'{name:<19}{value}' for name, value in facts.items()), end='\n\n')
    problems = broken + _find_setuptools_problems()
    shared = _find_package_conflicts(versions)
    for label, findings in (('Problem', problems), ('Warning', shared)):
        for cause, remedy in findings:
            print(f'{label}: {cause}\n  Remedy: {remedy}')
    failed = bool(problems) or (args.check and not _run_self_checks())
    if not failed and not shared:
        print('No problems found.')
    return int(failed)


def _run_self_checks() -> bool:
    from dsanet_mmdet.training.self_check import run_checks

    verdicts = []
    for has_passed, text in run_checks():
        print(f'{CHECK_LABELS[has_passed]}: {text}', flush=True)
        verdicts.append(has_passed is not False)
    if not all(verdicts):
        print('  Remedy: Pass --precision fp32 if only half precision fails, and report this output to us.')
    return all(verdicts)


def _find_torch_problems() -> list[tuple[str, str]]:
    from dsanet_mmdet.runtime.gpu_health import CPU_FALLBACK_HINT, find_gpu_problem

    return [(gpu.cause, f'{gpu.remedy} {CPU_FALLBACK_HINT}')] if (gpu := find_gpu_problem()) else []


def _find_import_problems() -> list[tuple[str, str]]:
    for module in IMPORTS:
        try:
            import_module(module)
        except Exception as error:
            remedy = next(remedy for sign, remedy in REMEDIES.items() if sign in str(error))
            return [(f'`import {module}` fails: {type(error).__name__}: {error}', remedy)]
    return []


def _find_setuptools_problems() -> list[tuple[str, str]]:
    if find_spec('pkg_resources') or list(distributions(name='onedl-mmengine')):
        return []
    return [("Without pkg_resources, no config can have `_base_ = 'mmdet::...'`.", "pip install 'setuptools<82'")]


def _find_package_conflicts(versions: dict[str, str]) -> list[tuple[str, str]]:
    findings = []
    for directory, providers in PROVIDERS.items():
        if len(installed := [name for name in providers if name in versions]) > 1:
            cause = (
                f'{" and ".join(installed)} share the directory {directory}/, so removing or upgrading one breaks both.'
            )
            remedy = (
                f'pip uninstall {" ".join(installed)}, then install just one of them, such as {SUPPORTED[directory]}'
            )
            findings.append((cause, remedy))
    return findings


def _collect_runtime_info() -> dict[str, str]:
    import mmcv
    import torch

    from dsanet_mmdet.compat.missing_ops import has_compiled_ops
    from dsanet_mmdet.runtime.devices import resolve_precision, select_device

    device = select_device()
    details = f'{torch.get_num_threads()} threads, no GPU is visible'
    if device == 'cuda':
        details = f'{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}'
    stand_ins = "torch and torchvision, for the ops of mmdet's configs; the others need compiled mmcv"
    return {
        'device': f'{device} ({details})',
        'precision': resolve_precision('auto', device),
        'ops': 'compiled mmcv' if has_compiled_ops(mmcv) else stand_ins,
    }
