"""A copy of the package whose csrc/ compiles in a moment, and real processes that run on it."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIMEOUT_SECONDS = 300  # Turns a hang into a failure.

MODULE_HEADER = """
#include <Python.h>
#define JOIN(a, b) a##b
#define MODULE_INIT(name) PyMODINIT_FUNC JOIN(PyInit_, name)()
"""
# Its Kernels is a pair: the back end, and what the library says that it is.
CORE = """
#include <dlfcn.h>
#include "module.h"
#include "math/answer.h"

static PyObject* kernels(PyObject*, PyObject* arguments) {
  PyObject* backend;
  const char* path;
  if (!PyArg_ParseTuple(arguments, "Os", &backend, &path)) return nullptr;
  void* library = dlopen(path, RTLD_NOW);
  if (!library) return PyErr_Format(PyExc_RuntimeError, "%s", dlerror());
  auto describe = reinterpret_cast<const char* (*)()>(dlsym(library, "describe"));
  return Py_BuildValue("Os", backend, describe());
}
static PyMethodDef methods[] = {{"Kernels", kernels, METH_VARARGS}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "core", nullptr, -1, methods};

MODULE_INIT(TORCH_EXTENSION_NAME) {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "answer", ANSWER);
  PyModule_AddStringConstant(module, "backend", "cpu");
  return module;
}
"""
GPU = """
#include "module.h"

int runtime_version();
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "gpu", nullptr, -1};

MODULE_INIT(TORCH_EXTENSION_NAME) {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "backend", runtime_version());
  return module;
}
"""
KERNEL = """
__global__ void fill(float* x) { *x = 1; }
void launch(float* x) { fill<<<1, 1>>>(x); }
int runtime_version() { return CUDART_VERSION; }
"""
LIBRARY = """
#include "math/answer.h"
#define QUOTE(...) #__VA_ARGS__
#define TEXT(macro) QUOTE(macro)

extern "C" __attribute__((visibility("default"))) const char* describe() {
  return TEXT(DYRELU_ELEMENT) " " TEXT(DYRELU_ACTIVATION);
}
"""
FUNCTORS = ("Swish", "MaxAffine<2>")
SOURCES = {
    "module.h": MODULE_HEADER,
    "math/answer.h": "#define ANSWER 42\n",
    "ops/core.cpp": CORE,
    "cuda/gpu.cpp": GPU,
    "cuda/kernel.cu": KERNEL,
    "library/cpu.cpp": LIBRARY,
    "library/cuda.cu": LIBRARY + KERNEL,
}

# Run before every script: a warning shows each time that it is issued.
PRELUDE = """
import sys, warnings
import torch
from dyrelu_cuda import loader
warnings.simplefilter("always", RuntimeWarning)
torch.manual_seed(0)

def swish(device_type="cpu", dtype=torch.float32):
    return loader.kernels_for(device_type, dtype, "Swish")
"""
_SETTINGS = ("DYRELU_REQUIRE_KERNELS", "TORCH_CUDA_ARCH_LIST")


def only_warning(result):
    (line,) = [line for line in result.stderr.splitlines() if "RuntimeWarning" in line]
    return line


def copy_project(destination):
    """What a build of the package reads, without the products of earlier builds."""
    products = shutil.ignore_patterns("__pycache__", "_prebuilt")
    for folder in ("dyrelu_cuda", "csrc"):
        shutil.copytree(ROOT / folder, destination / folder, ignore=products)
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, destination)


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def finish(process, expected_status=0):
    """Waits for a process from `TinyProject.start`, and returns its output."""
    stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == expected_status, stdout + stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout.strip(), stderr)


class TinyProject:
    def __init__(self, folder):
        # Spaces and the letters "arch" both upset torch's command lines.
        self.root = folder / "my research"
        self.cache = folder / "research cache"
        self.csrc = self.root / "csrc"
        copy_project(self.root)
        shutil.rmtree(self.csrc)
        for name, text in SOURCES.items():
            (self.csrc / name).parent.mkdir(parents=True, exist_ok=True)
            (self.csrc / name).write_text(text)
        self.set_functors(FUNCTORS)

    def set_functors(self, functors):
        with (self.root / "dyrelu_cuda/_ops/activations.py").open("a") as table:
            table.write(f"FUNCTORS = {functors!r}\n")

    def environment(self, **variables):
        inherited = {name: value for name, value in os.environ.items() if name not in _SETTINGS}
        defaults = {"TORCH_EXTENSIONS_DIR": self.cache, "CUDA_VISIBLE_DEVICES": ""}
        return inherited | {name: str(value) for name, value in (defaults | variables).items()}

    def start(self, script, cwd=None, **variables):
        """Starts the script in a process group of its own, with these environment variables."""
        return subprocess.Popen(
            [sys.executable, "-c", PRELUDE + textwrap.dedent(script)],
            cwd=cwd or self.root,
            env=self.environment(**variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, script, cwd=None, **variables):
        return finish(self.start(script, cwd, **variables))
