"""The objects of deploy/, and what a kubelet would make of a pod's command and variables."""

import re

import yaml
from support import TESTS

DEPLOY = TESTS.parent / "deploy"


def objects(name):
    return list(yaml.safe_load_all((DEPLOY / f"{name}.yaml").read_text()))


def by_kind(name):
    return {each["kind"]: each for each in objects(name)}


def job_spec(name):
    found = by_kind(name)
    return (found["CronJob"]["spec"]["jobTemplate"] if "CronJob" in found else found["Job"])["spec"]


def mpi_templates():
    replicas = by_kind("mpijob")["MPIJob"]["spec"]["mpiReplicaSpecs"]
    return [replicas[role]["template"] for role in ("Launcher", "Worker")]


def field_of(pod, path):
    if subscript := re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", path):
        return pod["metadata"][subscript[1]][subscript[2]]
    section, name = path.split(".")
    return pod[section][name]


def process_of(pod):
    """Its command line and variables. A variable can refer only to those before it."""
    (container,), variables = pod["spec"]["containers"], {}

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda reference: variables[reference[1]], text)

    for entry in container["env"]:
        if "value" in entry:
            variables[entry["name"]] = expand(entry["value"])
        elif field := entry["valueFrom"].get("fieldRef"):
            variables[entry["name"]] = field_of(pod, field["fieldPath"])
        else:
            variables[entry["name"]] = "secret {name}/{key}".format(**entry["valueFrom"]["secretKeyRef"])
    return [expand(word) for word in container["command"] + container.get("args", [])], variables
