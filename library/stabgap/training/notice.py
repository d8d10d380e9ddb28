# MOVED
from stabgap.training.job import give_notice as give
from stabgap.training.job import notice_given as given
from stabgap.training.job import withdraw_notice as withdraw
