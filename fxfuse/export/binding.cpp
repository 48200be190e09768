// run(plan, device, stream, *addresses). Python's own API compiles in a second, where PyTorch's headers take a minute.
#include <Python.h>

#include <exception>
#include <vector>

void fxfuse_run(int number, int device, void* stream, char* const* buffers);

static PyObject* run(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count < 3) return PyErr_Format(PyExc_TypeError, "run() takes a plan, a device, a stream and addresses");
  const int number = PyLong_AsLong(arguments[0]), device = PyLong_AsLong(arguments[1]);
  void* const stream = PyLong_AsVoidPtr(arguments[2]);
  std::vector<char*> buffers;
  for (Py_ssize_t i = 3; i < count; ++i) buffers.push_back(static_cast<char*>(PyLong_AsVoidPtr(arguments[i])));
  if (PyErr_Occurred()) return nullptr;
  try {
    fxfuse_run(number, device, stream, buffers.data());
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"run", reinterpret_cast<PyCFunction>(run), METH_FASTCALL, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "fxfuse_kernels", nullptr, -1, methods};

#define PASTE(a, b) a##b
#define INITIALIZER(name) PASTE(PyInit_, name)
PyMODINIT_FUNC INITIALIZER(TORCH_EXTENSION_NAME)() { return PyModule_Create(&definition); }
