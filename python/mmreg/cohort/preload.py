"""Prepares the fork server, from which all local workers inherit their modules."""

import gc

import mmreg.cohort.local_cluster
import mmreg.cohort.worker
import mmreg.io.nifti  # noqa: F401
from mmreg.cohort.ssl_workaround import install_ssl_workaround

install_ssl_workaround()  # A worker connects to the scheduler before `LocalWorkerSetup` runs.
gc.freeze()  # Otherwise each worker's first full collection copies every shared page that holds an object.
