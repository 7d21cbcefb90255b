"""A stand-in for GitHub Actions. It runs a workflow's shell steps, each job on a fresh machine."""

import fnmatch
import json
import re
import shutil
import subprocess
import sys

import uv
import yaml


class Context(dict):
    """Like GitHub's, it gives an empty string for what is not set."""

    def __getattr__(self, name):
        value = self.get(name, "")
        return Context(value) if isinstance(value, dict) else value


def evaluate(value, contexts):
    def result(expression):
        python = expression.replace("||", " or ").replace("&&", " and ").replace("-index", "_index")
        functions = {"fromJSON": json.loads, "always": lambda: True, "cancelled": lambda: False}
        names = {name: Context(each) for name, each in contexts.items()}
        return eval(re.sub(r"!(?!=)", " not ", python).strip(), functions, names)

    if whole := re.fullmatch(r"\$\{\{([^$]*)}}", value):
        return result(whole[1])
    return re.sub(r"\$\{\{(.*?)}}", lambda found: str(result(found[1])), value)


class Actions:
    def __init__(self, fork, origin, variables, secrets, after_secrets):
        """`after_secrets` is called with a job's folder after each step that had a secret."""
        self.fork, self.origin, self.after_secrets = fork, origin, after_secrets
        self.variables, self.secrets = variables, secrets
        self.actions, self.runners = [], []
        fork.install_program("vllm-fork", f'#!/bin/sh\nexec {sys.executable} -m vllm_fork "$@"\n')
        fork.install_program("uv", f'#!/bin/sh\nexec {uv.find_uv_bin()} "$@"\n')

    def run(self, name, ref="main", event="push", results=None):
        """`results` gives the result of any job that is not to be run."""
        text = self.fork.git("show", f"{ref}:.github/workflows/{name}", cwd=self.origin)
        workflow, needs = yaml.safe_load(text), {}
        github = {"token": "job-token", "event": {"repository": {"private": True}}, "ref_name": ref}
        github["event_name"] = event
        github["sha"] = self.fork.git("rev-parse", ref, cwd=self.origin).strip()
        shared = {"github": github, "needs": needs, "secrets": self.secrets, "vars": self.variables}
        for title, job in workflow["jobs"].items():
            if not evaluate(job.get("if", "${{ True }}"), shared):
                continue
            if title in (results or {}):
                needs[title] = {"result": results[title]}
                continue
            rows = job.get("strategy", {}).get("matrix", {}).get("include")
            for number, row in enumerate(evaluate(rows, shared) if rows else [{}]):
                contexts = shared | {"matrix": row, "strategy": {"job_index": number}, "steps": {}}
                self.runners.append(evaluate(job["runs-on"], contexts))
                self._job(workflow, job, contexts, self.fork.folder / f"{name}-{title}-{number}")
                outputs = job.get("outputs", {}).items()
                needs[title] = {"outputs": {key: evaluate(v, contexts) for key, v in outputs}}
                needs[title]["result"] = "success"

    def _job(self, workflow, job, contexts, machine):
        shutil.rmtree(machine, ignore_errors=True)
        (machine / "home").mkdir(parents=True)
        checkout, output = machine / "checkout", machine / "output"
        folder = workflow.get("defaults", {}).get("run", {}).get("working-directory", ".")
        for step in job["steps"]:
            if not evaluate(step.get("if", "${{ True }}"), contexts):
                continue
            if "uses" in step:
                inputs = {k: evaluate(str(v), contexts) for k, v in step.get("with", {}).items()}
                self._action(step["uses"].partition("@")[0], inputs, checkout, contexts)
                continue
            if ".github/prepare" in step["run"]:  # It would install the toolkit that is under test.
                assert (checkout / folder / ".github/prepare").exists()
                continue
            given = workflow["env"] | step.get("env", {})
            env = self.fork.env | {name: evaluate(text, contexts) for name, text in given.items()}
            env |= {
                "GITHUB_OUTPUT": str(output),
                "GITHUB_REF_NAME": contexts["github"]["ref_name"],
                "GITHUB_REPOSITORY": "org/fork",
                "GITHUB_RUN_ID": "5",
                "GITHUB_SERVER_URL": "https://forge.invalid",
                "GITHUB_SHA": contexts["github"]["sha"],
                "HOME": str(machine / "home"),
                "XDG_CACHE_HOME": str(machine / "cache"),
            }
            output.write_text("")
            command = ["bash", "-e", "-c", step["run"]]
            done = subprocess.run(command, cwd=checkout / folder, env=env, capture_output=True)
            assert done.returncode == 0, (step["run"], done.stderr.decode())
            outputs = dict(line.split("=", 1) for line in output.read_text().splitlines())
            contexts["steps"][step.get("id")] = {"outputs": outputs}
            if "secrets." in str(step):
                self.after_secrets(machine)

    def _action(self, name, inputs, checkout, contexts):
        self.actions.append(name)
        artifacts = self.fork.folder / "artifacts"
        if name == "actions/checkout":
            ref = contexts["github"]["ref_name"]
            self.fork.git("clone", "-q", "-b", ref, self.origin, checkout, cwd=self.fork.folder)
        elif name == "actions/upload-artifact":
            if (checkout / inputs["path"]).exists() or "if-no-files-found" not in inputs:
                target = artifacts / inputs["name"]
                shutil.copytree(checkout / inputs["path"], target, dirs_exist_ok=True)
        elif name == "actions/download-artifact":
            for each in artifacts.iterdir():
                if fnmatch.fnmatch(each.name, inputs.get("pattern") or inputs["name"]):
                    shutil.copytree(each, checkout / inputs["path"], dirs_exist_ok=True)
