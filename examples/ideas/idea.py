"""The one file to edit. As it stands it changes nothing, which makes the baseline."""


def patch(model):
    return model
