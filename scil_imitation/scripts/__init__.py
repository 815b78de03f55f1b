"""imitation's Sacred scripts, with this package's trainers. Only this package imports Sacred."""

from unittest import mock

# On import, imitation's ingredients query the git repository around their installed files. That
# raises an error if the virtual environment is in a repository that has no commit, or if git is
# older than GitPython supports. This is Sacred's result for `save_git_info=False`.
with mock.patch("sacred.dependencies.get_commit_if_possible", return_value=(None, None, None)):
    import imitation.scripts.train_adversarial
    import imitation.scripts.train_imitation  # noqa: F401
