"""An executor that runs the code of smolagents' CodeAgent in a sandbox."""

from typing import Any

from smolagents.local_python_executor import CodeOutput, InterpreterError, PythonExecutor

from strongroom_enclave.sandbox.box import Sandbox


class SandboxExecutor(PythonExecutor):  # type: ignore[misc]
    """Pass it as `CodeAgent(..., executor=SandboxExecutor(box))`. You must still close the box."""

    def __init__(self, box: Sandbox) -> None:
        self.state = {"_print_outputs": ""}  # where CodeAgent looks after an error
        self._box, self._answers = box, list[object]()
        self._variables: dict[str, Any] = {}
        self._unsent: dict[str, Any] = {}

    def send_tools(self, tools: dict[str, Any]) -> None:
        answers = self._answers

        def final_answer(*arguments: object, **options: object) -> None:
            if not answers:  # keep only the first, or the code could fill the agent's memory
                answers.append(tools["final_answer"](*arguments, **options))
            raise SystemExit  # which `except Exception` in the model's code does not catch

        self._box.tools |= tools | {"final_answer": final_answer}

    def send_variables(self, variables: dict[str, Any]) -> None:
        self._variables |= variables
        self._unsent |= variables

    def __call__(self, code_action: str) -> Any:
        self._answers.clear()
        done = self._box.run(code_action, self._unsent)
        self._unsent = dict(self._variables) if done.restarted else {}
        self.state["_print_outputs"] = done.stdout
        if self._answers:
            return CodeOutput(self._answers[0], done.stdout, True)
        if done.error:
            raise InterpreterError(done.error)
        return CodeOutput(done.value, done.stdout, False)
